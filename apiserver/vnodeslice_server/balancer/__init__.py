"""Who owns which slice: the pure planner and phase rules, and the loops that apply them."""
