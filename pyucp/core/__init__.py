"""The objects that a user holds. They check arguments and join the parts together, and hold no protocol logic."""
