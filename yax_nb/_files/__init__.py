"""`save` and `load`: edits and weights in a folder.

A save is `edits.json` and `weights.safetensors`. It holds no code and no trace: `load` replays the edits on a trace
that the user has made, and looks up their functions by name. Start at `saving.py` and `loading.py`.

- `edits.py` turns edits into JSON and back, with `values.py` for their arguments and `names.py` for code.
- `places.py` finds the weights among a call's arguments, and names them.
- `folders.py` replaces a save safely. `documents.py` and `tensors.py` read and write its two files.
- `peft/` converts to and from the adapters of Hugging Face's PEFT.
"""
