# Compares an idle ring, a typical one and one ten times as large. The cost above idle should grow linearly at most.
phases:
  - {name: idle, slices: 1, settle: 0, joinRate: 5/s, hold: 10s}
  - {name: usual, slices: 128, members: 25, hold: 10s}
  - {name: ten times, slices: 1280, members: 250, hold: 10s}
