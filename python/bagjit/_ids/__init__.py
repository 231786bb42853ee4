"""Raw ids: a table's `id_map`, and the step that turns a call's ids into rows."""
