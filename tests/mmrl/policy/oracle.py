"""Scores completions with transformers alone: the processor's own output through the model's own forward."""

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor


class Oracle:
    def __init__(self, model_name, **processor_kwargs):
        self.processor = AutoProcessor.from_pretrained(model_name, **processor_kwargs)
        self.model = AutoModelForImageTextToText.from_pretrained(model_name, dtype=torch.float32).eval()

    def inputs(self, sample):
        text = self.processor.apply_chat_template(sample.messages, add_generation_prompt=True, tokenize=False)
        video = {}
        if sample.videos:
            # Every video here is a file of 10 frames a second, from which frames were taken at even steps.
            timing = []
            for clip in sample.videos:
                indices = [round(10 * time) for time in clip.times]
                total = len(clip) * (indices[1] - indices[0])
                timing.append({"fps": 10, "frames_indices": indices, "total_num_frames": total, "duration": total / 10})
            frames = [clip.frames for clip in sample.videos]
            if self.model.config.model_type == "smolvlm":
                frames = [frames]
            video = {"videos": frames, "video_metadata": timing, "do_sample_frames": False}
        images = [sample.images] if sample.images else None
        has_bos = text.startswith(self.processor.tokenizer.bos_token or "\0")
        inputs = dict(
            self.processor(text=[text], images=images, return_tensors="pt", add_special_tokens=not has_bos, **video)
        )
        inputs.pop("video_metadata", None)
        return inputs

    @torch.no_grad()
    def forward(self, inputs, completion):
        inputs = {**inputs, "input_ids": torch.cat([inputs["input_ids"], completion[None]], dim=1)}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        for name in {"mm_token_type_ids", "token_type_ids"} & set(inputs):
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(completion)))
        self.model.base_model.rope_deltas = None
        return self.model(**inputs, output_hidden_states=True, use_cache=False)

    def measures(self, inputs, completion, banned, temperature=1.0):
        """Each completion token's log-prob, entropy and visual similarity, worked out the long way."""
        output = self.forward(inputs, completion)
        logits = output.logits[0, -len(completion) - 1 : -1] / temperature
        distribution = torch.distributions.Categorical(logits=logits.index_fill(1, banned, -torch.inf))
        ids = inputs["input_ids"][0]
        vision = (ids == self.model.config.image_token_id) | (ids == getattr(self.model.config, "video_token_id", -1))
        similarity = torch.zeros(len(completion))
        if vision.any():
            cosines = [
                torch.cosine_similarity(hidden[0, len(ids) :, None], hidden[0, None, : len(ids)][:, vision], dim=-1)
                for hidden in output.hidden_states
            ]
            similarity = torch.stack(cosines).mean(dim=(0, 2))
        return {
            "logp": distribution.log_prob(completion),
            "entropy": distribution.entropy(),
            "visual_similarity": similarity,
        }

    def assert_matches(self, rollouts, found, banned):
        for row, (group, length) in enumerate(zip(rollouts.group.tolist(), rollouts.lengths.tolist(), strict=True)):
            inputs = self.inputs(rollouts.prompts[group].sample)
            expected = self.measures(
                inputs, rollouts.completion_ids[row, :length], banned, rollouts.sampling.temperature
            )
            for name, values in found.items():
                torch.testing.assert_close(values[row, :length], expected[name], atol=1e-4, rtol=0, msg=name)
                assert not values[row, length:].any()
