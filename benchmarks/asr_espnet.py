"""ESPnet's side of asr.py, run by the Python of ESPnet's own environment: python asr_espnet.py BATCHES.pt"""

import json
import sys
import time
from importlib.metadata import version
from typing import Any

import torch
from espnet2.asr.ctc import CTC
from espnet2.asr.decoder.transformer_decoder import TransformerDecoder
from espnet2.asr.encoder.e_branchformer_encoder import EBranchformerEncoder
from espnet2.asr.espnet_model import ESPnetASRModel


def build(sizes: dict[str, Any], vocab_size: int) -> ESPnetASRModel:
    """ESPnet's model with the same sizes, and dropout in the same places."""
    width, heads, dropout = sizes["hidden_size"], sizes["num_attention_heads"], sizes["dropout"]
    shared = {"attention_heads": heads, "dropout_rate": dropout, "positional_dropout_rate": dropout}
    encoder = EBranchformerEncoder(
        80,
        width,
        num_blocks=sizes["encoder_layers"],
        linear_units=sizes["encoder_ffn_dim"],
        cgmlp_linear_units=sizes["encoder_ffn_dim"],
        cgmlp_conv_kernel=sizes["kernel_size"],
        merge_conv_kernel=sizes["kernel_size"],
        use_ffn=True,
        macaron_ffn=True,
        attention_dropout_rate=dropout,
        **shared,
    )
    decoder = TransformerDecoder(
        vocab_size,
        width,
        num_blocks=sizes["decoder_layers"],
        linear_units=sizes["decoder_ffn_dim"],
        self_attention_dropout_rate=dropout,
        src_attention_dropout_rate=dropout,
        **shared,
    )
    return ESPnetASRModel(
        vocab_size,
        [str(token) for token in range(vocab_size)],
        **dict.fromkeys(["frontend", "specaug", "normalize", "preencoder", "postencoder", "joint_network"]),
        encoder=encoder,
        decoder=decoder,
        ctc=CTC(vocab_size, width),
        ctc_weight=0.3,
        lsm_weight=0.1,
        report_cer=False,
        report_wer=False,
    )


def main(path: str) -> None:
    work = torch.load(path)
    torch.set_num_threads(work["threads"])
    model = build(work["sizes"], work["vocab_size"]).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=1e-6, fused=True)
    seconds = []
    for batch in work["batches"]:
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=work["precision"] == "bf16"):
            loss, _, _ = model(**batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(json.dumps({"seconds": seconds, "parameters": parameters, "version": version("espnet")}))


if __name__ == "__main__":
    main(sys.argv[1])
