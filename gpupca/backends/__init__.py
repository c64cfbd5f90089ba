"""The arithmetic on each kind of device, behind one protocol, and the choice among them."""
