"""What invented forms gain: in instructions for sm_90 and the A3, and in time on this machine."""
