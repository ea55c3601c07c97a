#!/bin/bash
export HF_HUB_OFFLINE=1 LORA_RANK=4
OUTPUT=output/$(date +%m%d)

torchrun --standalone --nproc_per_node 2 finetune.py \
    --output "$OUTPUT" \
    --steps 3
