"""A LoRA fine-tune of a tiny Qwen2 with Hugging Face's Trainer."""

import argparse
import os

import torch
from peft import LoraConfig, get_peft_model
from transformers import Qwen2Config, Qwen2ForCausalLM, Trainer, TrainingArguments


class VisibleTrainer(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        self.accelerator.backward(loss)  # @backward
        return loss.detach()  # @after


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--output")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()

    torch.manual_seed(0)
    config = Qwen2Config(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=32,
    )
    lora = LoraConfig(
        r=int(os.environ["LORA_RANK"]), target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
    )
    arguments = TrainingArguments(
        options.output,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(128, (32, 16))]
    trainer = VisibleTrainer(get_peft_model(Qwen2ForCausalLM(config), lora), arguments, train_dataset=data)
    result = trainer.train()
    outcome = f"finished {result.global_step} steps, loss {result.training_loss.hex()}"
    print(f"rank {arguments.process_index} {outcome}\n", end="", flush=True)


if __name__ == "__main__":
    main()
