# One build for each.
environment: [new, upgraded]
