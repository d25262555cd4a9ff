<?xml version="1.0"?>
<!-- A trolley on a rail, and a load on a rope that stays taut and is wound in and out. -->
<robot name="gantry_crane_hoist">
  <link name="rail"/>
  <link name="carriage">
    <inertial>
      <mass value="40"/>
      <inertia ixx="0.7" iyy="1" izz="1.4" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <link name="sheave">
    <inertial>
      <mass value="1"/>
      <inertia ixx="0.01" iyy="0.01" izz="0.01" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <!-- A 0.3 m cube, 1.5 m below the pivot when `rope` is at zero. -->
  <link name="load">
    <inertial>
      <origin xyz="0 0 -1.5"/>
      <mass value="60"/>
      <inertia ixx="0.9" iyy="0.9" izz="0.9" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="trolley" type="prismatic">
    <parent link="rail"/>
    <child link="carriage"/>
    <axis xyz="1 0 0"/>
    <limit lower="-2.5" upper="2.5" effort="600" velocity="4"/>
  </joint>
  <joint name="swing" type="continuous">
    <parent link="carriage"/>
    <child link="sheave"/>
    <axis xyz="0 1 0"/>
  </joint>
  <joint name="rope" type="prismatic">
    <parent link="sheave"/>
    <child link="load"/>
    <axis xyz="0 0 -1"/>
    <limit lower="-1.2" upper="2" effort="1500" velocity="1"/>
  </joint>
</robot>
