"""Looking at one ring: `vnodeslice top` and `vnodeslice why`."""
