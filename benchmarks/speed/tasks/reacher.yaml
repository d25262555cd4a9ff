# Gymnasium's Reacher-v5, from its own model file. The goals' weights make the cost approximate the distance.
period: 20 ms
episode: 1 s
plant:
  model: reacher.xml
  joints: {target_x: {locked: true}, target_y: {locked: true}}
  start:
    joint0.position: [-0.1, 0.1]
    joint1.position: [-0.1, 0.1]
actuators:
  shoulder: {drives: joint0.effort, range: [-200, 200], safe: 0}
  elbow: {drives: joint1.effort, range: [-200, 200], safe: 0}
sensors:
  first: {reads: joint0.position, unit: rad, range: [-3.1416, 3.1416], wraps: true}
  second: {reads: joint1.position, range: [-4, 4]}
  first_speed: {reads: joint0.velocity, range: [-150, 150]}
  second_speed: {reads: joint1.velocity, range: [-150, 150]}
derived:
  x: 0.1 * cos(first) + 0.11 * cos(first + second)
  y: 0.1 * sin(first) + 0.11 * sin(first + second)
goals:
  x: {setpoint: [-0.18, 0.18], tolerance: 0.01, weight: 0.008}
  y: {setpoint: [-0.18, 0.18], tolerance: 0.01, weight: 0.008}
costs:
  effort: (shoulder / 200) ** 2 + (elbow / 200) ** 2
baseline: {type: expression, shoulder: 0, elbow: 0}
stages: [{name: only, simulator: mujoco, step: 20 ms}]
training: {authority: 100%, polish: false}
