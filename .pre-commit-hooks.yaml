- id: rankwise-lint
  name: rankwise lint
  description: "Find code that runs only on CUDA. Add `args: [--fix]` to port it."
  entry: rankwise lint
  language: python
  types: [python]
  require_serial: true  # It uses every core by itself.
