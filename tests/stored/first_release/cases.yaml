settings: {iterations: 6, benchmark.settle_seconds: 0, runtime: eager, threads: 1}
cases: [{batch: 1}, {batch: 2}, {image_size: 100}]
