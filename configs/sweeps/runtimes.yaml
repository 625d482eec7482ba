# Every installed runtime, and the native engine in int16, on the model and data that flags name.
cases:
  - {system.runtime: installed}
  - {system.runtime: native, model.precision: int16}
settings:
  benchmark.seconds: 20
