"""The shape and the training loop that the target and the drafter share."""

import torch
from language import END, VOCABULARY

MOST_TOKENS = 512
SHAPE = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,  # The smallest that vLLM's CPU attention takes.
    "max_position_embeddings": MOST_TOKENS,
    "bos_token_id": None,
    "eos_token_id": VOCABULARY.index(END),
}


def train(model, loss_of, steps):
    """`loss_of` takes a number of texts and their length. Short texts teach fast, and long ones keep it right."""
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, steps, pct_start=0.1, cycle_momentum=False)
    for step in range(steps):
        length = 8 if step < 0.3 * steps else (32, 128, MOST_TOKENS)[step % 3]
        loss_of(MOST_TOKENS // length, length).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.requires_grad_(False)
