"""Adapters in the format of Hugging Face's PEFT: `adapter_config.json` and `adapter_model.safetensors`.

PEFT knows a layer by its dotted name in PyTorch, and keeps its arrays in PyTorch's layout. Start at `layers.py`, which
sees a trace in that way. `reading.py` and `writing.py` are the two directions, `config.py` handles the JSON, and
`naming.py` pairs our layers' names with PyTorch's.
"""
