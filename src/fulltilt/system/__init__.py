"""The machine and the process: devices, compiling, memory, files and caches."""
