"""Everything live. `sources` reads cameras, `loop` turns what they show into reports, and `delivery` sends them."""
