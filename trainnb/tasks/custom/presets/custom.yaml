# A start for a task of your own, which brings its model and data: job = YourTask.attach(trainnb.preset("custom"))
task: {kind: custom}
architecture: {}
sample: true
tf32: true
loader_workers: auto
learning_rate: 1e-3
epochs: 1
