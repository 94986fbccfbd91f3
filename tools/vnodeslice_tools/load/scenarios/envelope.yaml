# The limit of each dimension, and of the pairs that interact. Each phase starts from nothing, and rises until it
# misses an objective. The steps suit two cores. What a phase sets carries over, but not what it raises.
phases:
  # Members and their heartbeat rate. A member renews four times in a lease.
  - {name: members at 4 s, lease: 4, slices: 1536, settle: 0, hold: 5s, against: lease,
     raise: {members: [500, 750, 1000, 1500]}}
  - {name: members at 10 s, lease: 10, slices: 3072, hold: 10s, against: lease,
     raise: {members: [1000, 1500, 2000, 3000]}}
  - {name: members at 20 s, lease: 20, slices: 4096, hold: 20s, against: lease, raise: {members: [2000, 3000, 4000]}}

  # Members and churn. Each member has four slices.
  - {name: churn of 100, members: 100, slices: 400, hold: 5s, against: members, raise: {churn: [10, 20, 40]}}
  - {name: churn of 1000, members: 1000, slices: 4000, hold: 5s, against: members, raise: {churn: [5, 10, 20, 40]}}
  - {name: crashes, members: 100, slices: 400, lease: 4, hold: 5s, raise: {crashes: [0.2, 2, 5, 10]}}

  # Slices, and lists of all of them.
  - {name: lists of 1024, members: 0, lease: 10, slices: 1024, hold: 5s, against: slices,
     raise: {lists: [50, 100, 200, 400]}}
  - {name: lists of 8192, slices: 8192, hold: 5s, against: slices, raise: {lists: [10, 20, 40, 80]}}
  - {name: lists of 65536, slices: 65536, hold: 5s, against: slices, raise: {lists: [1, 2, 4, 8]}}

  # One dimension each.
  - {name: rings, members: 1, slices: 4, hold: 5s, raise: {rings: [500, 1000, 2000]}}
  - {name: watchers, members: 4, slices: 256, hold: 5s, raise: {watchers: [1000, 2000, 4000, 8000]}}
  - {name: gets, hold: 5s, raise: {gets: [250, 500, 1000, 2000]}}
  - {name: writes, hold: 5s, raise: {writes: [50, 100, 200, 400]}}

  # Watched objects and their size. The churn makes members list them while they change.
  - {name: objects of 2 KB, objectSize: 2KB, churn: 0.2, changes: 10, hold: 5s, against: objectSize,
     raise: {objects: [5000, 10000, 20000, 40000]}}
  - {name: objects of 64 KB, objectSize: 64KB, hold: 5s, against: objectSize, raise: {objects: [1000, 2000, 4000, 8000]}}
  - {name: objects of 1 MB, objectSize: 1MB, changes: 2, hold: 5s, against: objectSize,
     raise: {objects: [50, 100, 200, 400]}}
  - {name: changes, objects: 500, objectSize: 2KB, churn: 0, hold: 5s, raise: {changes: [100, 200, 400, 800]}}
