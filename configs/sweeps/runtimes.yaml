# Compares every installed runtime, and the native engine (yolometer's own CPU runtime) in int16.
# Give the model and the dataset with flags, such as --weights and --data.
cases:
  - {system.runtime: installed}
  - {system.runtime: native, model.precision: int16}
settings:
  benchmark.seconds: 20
