"""The probe, which runs inside each Python process of somebody's script.

The doctor copies this package to a folder on the script's `PYTHONPATH`. That Python may be as old
as 3.9, and may have neither fulltilt nor NumPy, so only the standard library is imported here.
The probe records and does not interpret: `records.py` describes what it writes.
"""

# The variables through which the doctor speaks to the probe.
FOLDER, DOCTOR_PID, REMEDIES = (f"FULLTILT_PROBE_{x}" for x in ("FOLDER", "DOCTOR", "REMEDIES"))
# The name of the copy, which no script is likely to use.
PACKAGE = "_fulltilt_probe"
