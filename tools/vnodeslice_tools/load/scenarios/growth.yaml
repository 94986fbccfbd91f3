# Nothing, a usual size, and ten times that. What each costs beyond the first should grow no faster than it does.
phases:
  - {name: idle, slices: 1, settle: 0, joinRate: 10/s, hold: 10s}
  - {name: usual, slices: 256, members: 50, hold: 10s}
  - {name: ten times, slices: 2560, members: 500, hold: 10s}
