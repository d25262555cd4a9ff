# Bring the KUKA iiwa 14's flange to a point through the model's own position servos, with an unknown payload.
# The model is MuJoCo Menagerie's, unedited. The robot's controller reports where the flange is.
name: iiwa_reach
period: 50 ms
episode: 4 s

plant:
  model: ../../../shared/data/kuka_iiwa14/iiwa14.xml
  contacts: false
  start:
    joint1.position: [-0.05, 0.05]
    joint2.position: [0.735, 0.835]
    joint3.position: [-0.05, 0.05]
    joint4.position: [-1.62, -1.52]
    joint5.position: [-0.05, 0.05]
    joint6.position: [0.735, 0.835]
    joint7.position: [-0.05, 0.05]

parameters:
  link7.mass: {value: 4, vary: [1.2, 8]}  # The flange, and what it carries.
  link4.mass: {vary: 10%}

actuators:
  axis1: {drives: joint1.position, unit: rad, range: [-0.7, 0.7], safe: hold, max_rate: 1.3, move_cost: 0.3 s}
  axis2: {drives: joint2.position, unit: rad, range: [0.1, 1.5], safe: hold, max_rate: 1.3, move_cost: 0.3 s}
  axis3: {drives: joint3.position, unit: rad, range: [-0.7, 0.7], safe: hold, max_rate: 1.3, move_cost: 0.3 s}
  axis4: {drives: joint4.position, unit: rad, range: [-2.09, -0.9], safe: hold, max_rate: 1.3, move_cost: 0.3 s}
  axis5: {drives: joint5.position, unit: rad, range: [-0.7, 0.7], safe: hold, max_rate: 1.3, move_cost: 0.3 s}
  axis6: {drives: joint6.position, unit: rad, range: [0.1, 1.5], safe: hold, max_rate: 1.3, move_cost: 0.3 s}
  axis7: {drives: joint7.position, unit: rad, range: [-0.7, 0.7], safe: hold, max_rate: 1.3, move_cost: 0.3 s}

sensors:
  angle1: {reads: joint1.position, unit: rad, range: [-3, 3], resolution: 0.0001}
  angle2: {reads: joint2.position, unit: rad, range: [-3, 3], resolution: 0.0001}
  angle3: {reads: joint3.position, unit: rad, range: [-3, 3], resolution: 0.0001}
  angle4: {reads: joint4.position, unit: rad, range: [-3, 3], resolution: 0.0001}
  angle5: {reads: joint5.position, unit: rad, range: [-3, 3], resolution: 0.0001}
  angle6: {reads: joint6.position, unit: rad, range: [-3, 3], resolution: 0.0001}
  angle7: {reads: joint7.position, unit: rad, range: [-3, 3], resolution: 0.0001}
  x: {reads: attachment_site.x, unit: m, range: [-1, 1.4], resolution: 0.0001}
  y: {reads: attachment_site.y, unit: m, range: [-1, 1.4], resolution: 0.0001}
  z: {reads: attachment_site.z, unit: m, range: [-1, 1.4], resolution: 0.0001}

goals:
  x: {setpoint: [0.45, 0.7], changes_every: 2.5 s, tolerance: 0.002}
  y: {setpoint: [-0.2, 0.2], changes_every: 2.5 s, tolerance: 0.002}
  z: {setpoint: [0.15, 0.45], changes_every: 2.5 s, tolerance: 0.002}

limits:
  z: {operate: [0.05, 0.8], trip: [0, 1]}

baseline: {type: lqr}

stages:
  - {name: rough, simulator: mujoco, step: 12.5 ms}
  - {name: fine, simulator: mujoco, step: 5 ms}
