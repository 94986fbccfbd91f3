# Finds the limit of each dimension, and of each pair that interacts. Each phase starts on an empty target, and
# raises one field until it misses an objective. Each first step is small, for slow cores. Later phases inherit
# the fields that a phase sets, but not the field that it raises.
phases:
  # Members and their heartbeat rate. A member sends up to four heartbeats per lease duration.
  - {name: members at 4 s, lease: 4, slices: 1536, settle: 0, hold: 5s, against: lease,
     raise: {members: [50, 100, 200, 300, 450, 700, 1000]}}
  - {name: members at 10 s, lease: 10, slices: 3072, hold: 10s, against: lease,
     raise: {members: [150, 300, 500, 750, 1100, 1600, 2400]}}
  - {name: members at 20 s, lease: 20, slices: 4096, hold: 20s, against: lease,
     raise: {members: [300, 600, 1000, 1500, 2200, 3300]}}

  # Members and churn. Each member has four slices.
  - {name: churn of 100, members: 100, slices: 400, hold: 5s, against: members,
     raise: {churn: [1, 2, 5, 10, 20, 40, 80]}}
  - {name: churn of 400, members: 400, slices: 1600, hold: 5s, against: members,
     raise: {churn: [1, 2, 5, 10, 20, 40]}}
  - {name: crashes, members: 50, slices: 200, lease: 4, hold: 5s, raise: {crashes: [0.2, 0.5, 1, 2, 5, 10, 20, 40]}}

  # Slices, and lists of all of them. The hold is long enough for a backlog to exceed the objective of 5 s.
  - {name: lists of 1024, members: 0, lease: 10, slices: 1024, hold: 15s, against: slices,
     raise: {lists: [25, 50, 100, 200, 400, 800]}}
  - {name: lists of 8192, slices: 8192, hold: 15s, against: slices, raise: {lists: [2, 5, 10, 20, 40, 80, 160]}}
  - {name: lists of 65536, slices: 65536, hold: 15s, against: slices, raise: {lists: [0.5, 1, 2, 4, 8, 16]}}

  # Single dimensions.
  - {name: rings, members: 1, slices: 4, lease: 60, hold: 5s, raise: {rings: [250, 500, 1000, 2000, 4000]}}
  - {name: watchers, members: 4, slices: 256, lease: 10, hold: 5s, raise: {watchers: [500, 1000, 2000, 4000, 8000]}}
  - {name: gets, hold: 5s, raise: {gets: [50, 125, 250, 500, 1000, 2000, 4000]}}
  - {name: writes, hold: 5s, raise: {writes: [10, 25, 50, 100, 200, 400, 800]}}

  # Watched objects and their size. The churn makes members list them while they change.
  - {name: objects of 2 KB, objectSize: 2KB, churn: 0.2, changes: 10, hold: 5s, against: objectSize,
     raise: {objects: [2500, 5000, 10000, 20000, 40000, 80000]}}
  - {name: objects of 64 KB, objectSize: 64KB, hold: 5s, against: objectSize,
     raise: {objects: [250, 500, 1000, 2000, 4000, 8000]}}
  - {name: objects of 1 MB, objectSize: 1MB, changes: 2, hold: 5s, against: objectSize,
     raise: {objects: [25, 50, 100, 200, 400]}}
  - {name: changes, objects: 500, objectSize: 2KB, churn: 0, hold: 5s, raise: {changes: [50, 100, 200, 400, 800]}}
