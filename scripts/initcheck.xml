<?xml version="1.0" encoding="utf-8"?>
<!-- The false alarms that `scripts/trust initcheck` leaves out. -->
<ComputeSanitizerOutput>
  <!--
  initcheck counts all 16 bytes of a cp.async whose src-size is smaller. lift_splat's backward
  kernel ends each row of odd width with such a copy, so the array's last row is reported. That
  kernel's 16-byte reads are all of operands, never of scratch memory.
  -->
  <record>
    <kind>Initcheck</kind>
    <what>
      <text>Uninitialized __global__ memory read of size 16 bytes</text>
      <size>16</size>
    </what>
    <where>
      <func>.*walk_columns.*</func>
    </where>
  </record>
</ComputeSanitizerOutput>
