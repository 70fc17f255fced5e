"""`lora` and `dora`: low-rank adapters beside the kernels that they change."""
