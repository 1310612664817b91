# One build for each kind of environment. conda-build would take a list in brackets for a selector.
history:
  - new
  - upgraded
