"""The kernel's side of the live tree. Its TypeScript is in `js/`.

`show.py` makes a `Viewer` (`viewer.py`), which passes each request of the page to a method of `ViewerSession`. Start
there, in `session.py`. It uses `search.py` for the query box, `details.py` for the panel and `heat.py` for a column of
measurements. `tensors.py` computes arrays on request, which `attention.py` arranges and `pictures.py` draws.
"""
