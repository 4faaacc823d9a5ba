"""Starting a run: a request is resolved, and the resolved run is built into a `Trainer`.

`resolve` (or `resume`, for a saved run) opens the sources and decides every open option. `build`
compiles and allocates, and decides nothing. Mistakes are found before anything is written.
"""
