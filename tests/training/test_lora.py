import trainnb
from helpers import *
def test_x(tiny_job,tmp_path):
    run=trainnb.train(tiny_job(tmp_path/"r",{"lora.rank":4}))
    print(losses(run), list(last_weights(run)), (run.path/"adapter/adapter_config.json").read_text()[:600], (run.path/"logs/rank-0.log").read_text())
    trainnb.train(tiny_job(tmp_path/"r",{"lora.rank":4},max_steps=12))
    trainnb.train(tiny_job(tmp_path/"p",max_steps=2,init_from=run.checkpoints[0]))
