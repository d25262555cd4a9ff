# Gymnasium's InvertedDoublePendulum-v5, from its own model file. The cost is the penalty in its reward.
period: 50 ms
episode: 5 s
plant:
  model: inverted_double_pendulum.xml
  start:
    slider.position: [-0.1, 0.1]
    hinge.position: [-0.1, 0.1]
    hinge2.position: [-0.1, 0.1]
    slider.velocity: [-0.25, 0.25]
    hinge.velocity: [-0.25, 0.25]
    hinge2.velocity: [-0.25, 0.25]
actuators:
  force: {drives: slider.effort, range: [-500, 500], safe: 0}
sensors:
  cart: {reads: slider.position, range: [-1.2, 1.2]}
  lower: {reads: hinge.position, range: [-3, 3]}
  upper: {reads: hinge2.position, range: [-3, 3]}
  cart_speed: {reads: slider.velocity, range: [-20, 20]}
  lower_speed: {reads: hinge.velocity, range: [-50, 50]}
  upper_speed: {reads: hinge2.velocity, range: [-50, 50]}
derived:
  height: 0.6 * (cos(lower) + cos(lower + upper))
goals:
  cart: {setpoint: 0, tolerance: 0.2, weight: 0}
costs:
  reward: >
    0.01 * slider.position ** 2 + (0.6 * (cos(hinge.position) + cos(hinge.position + hinge2.position)) - 2) ** 2 - 0.64
    + 0.001 * hinge.velocity ** 2 + 0.005 * hinge2.velocity ** 2
limits:
  height: {trip: [1, 1.5]}
baseline: {type: expression, force: 0}
stages: [{name: only, simulator: mujoco, step: 50 ms}]
training: {authority: 100%, polish: false}
