"""The manual's Trainer, beside one that builds torch's AdamW from the same arguments."""

import torch
from manual import assert_follows_and_resumes, run_example, weights
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from apex.optimizers import FusedAdamW


def new_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2)
    return LlamaForCausalLM(config)


def new_arguments(device, folder):
    return TrainingArguments(
        str(folder),
        use_cpu=device == "cpu",
        optim="adamw_torch",
        learning_rate=2e-3,
        weight_decay=0.1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=6,
        save_steps=3,
        report_to="none",
        disable_tqdm=True,
    )


def test_the_trainer_follows_adamw_and_resumes(device, tmp_path):
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(32, (48, 8))]

    def train(name, checkpoint=None):
        names = {"Trainer": Trainer, "FusedAdamW": FusedAdamW, "dataset": dataset}
        names.update(model=new_model(), args=new_arguments(device, tmp_path / name))
        trainer = run_example("a transformers script", names)["trainer"]
        trainer.train(resume_from_checkpoint=checkpoint and str(tmp_path / checkpoint))
        assert type(trainer.optimizer.optimizer) is FusedAdamW
        return weights(trainer.model)

    adamw = Trainer(new_model(), new_arguments(device, tmp_path / "adamw"), train_dataset=dataset)
    adamw.train()
    start, expected = weights(new_model()), weights(adamw.model)
    unbroken, resumed = train("unbroken"), train("resumed", "unbroken/checkpoint-3")
    assert_follows_and_resumes(start, expected, unbroken, resumed)
    switched = train("switched", "adamw/checkpoint-3")
    torch.testing.assert_close(switched, expected, rtol=0, atol=5e-6)
