"""HTML, graphs, exports and the widget. All read the same attributes."""
