"""The commands that inspect one ring: `vnodeslice top` and `vnodeslice why`."""
