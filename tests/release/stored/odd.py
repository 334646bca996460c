def odd(completion_ids):
    return [sum(ids) % 2 for ids in completion_ids]
