"""The kernel's side of the live tree. Its TypeScript is in `js/`."""
