# Compares an idle ring, a typical one and one ten times as large. The cost above idle should grow linearly at most.
phases:
  - {name: idle, slices: 1, settle: 0, joinRate: 10/s, hold: 10s}
  - {name: usual, slices: 256, members: 50, hold: 10s}
  - {name: ten times, slices: 2560, members: 500, hold: 10s}
