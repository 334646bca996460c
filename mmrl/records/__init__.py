"""The records that pass from one stage of a step to the next, and the base class of a method's parts."""
