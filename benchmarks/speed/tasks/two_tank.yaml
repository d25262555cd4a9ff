# The plant, period and integration step of NeuroMANCER's two-tank tutorial (examples/control, part 3).
# The measured demand, the separate setpoints and the cost are chosen. two_tank.py has the same numbers.
period: 10 s
episode: 1000 s
parameters: {inlet: 0.08, outlet: 0.04}
plant:
  start: balanced
  states:
    h1: {start: 0.3, min: 0}
    h2: {start: 0.65, min: 0}
  rates:
    h1: inlet * (1 - valve) * pump - outlet * sqrt(h1)
    h2: inlet * valve * pump + outlet * sqrt(h1) - outlet * sqrt(h2) - demand
disturbances:
  demand: {range: [0, 0.005], changes_every: 250 s}
actuators:
  pump: {range: [0, 1], start: 0.45, safe: 0, move_cost: 10 s}
  valve: {range: [0, 1], start: 0.35, safe: 0, move_cost: 10 s}
sensors:
  upper: {reads: h1, range: [0, 1.5]}
  lower: {reads: h2, range: [0, 1.5]}
  outflow: {reads: demand, range: [-0.005, 0.01]}
goals:
  upper: {setpoint: [0.2, 0.45], changes_every: 250 s, tolerance: 0.01}
  lower: {setpoint: [0.5, 0.8], changes_every: 250 s, tolerance: 0.01}
stages: [{name: only, step: 10 s}]
