"""Generate the example rows from templates: requests to a smart home, and the JSON command for each.

No held-out request is among the training rows, even in other manners.
"""

import json
import random
from pathlib import Path

ROOMS = ["kitchen", "bedroom", "living room", "office", "garage", "hallway", "bathroom", "nursery", "attic"]
SLOTS: dict[str, list] = {
    "room": ROOMS,
    "level": list(range(5, 100, 5)),
    "degrees": list(range(16, 27)),
    "minutes": [2, 3, 5, 8, 10, 12, 15, 20, 25, 30, 40, 45, 90],
    "genre": ["jazz", "rock", "classical", "hip hop", "blues", "reggae", "folk", "techno"],
    "door": ["front", "back", "side", "cellar", "patio", "shed"],
    "item": ["milk", "eggs", "bread", "coffee", "rice", "apples", "soap", "batteries", "olive oil", "tea"],
}
WORDINGS = {
    "lights_on": ["turn on the {room} lights", "it's too dark in the {room}", "light up the {room}"],
    "lights_off": ["turn off the {room} lights", "kill the lights in the {room}", "lights out in the {room}"],
    "dim": ["dim the {room} lights to {level}%", "set the {room} brightness to {level} percent"],
    "thermostat": ["make it {degrees} degrees in the {room}", "set the {room} heating to {degrees}"],
    "timer": [
        "set a timer for {minutes} minutes",
        "ping me in {minutes} minutes",
        "count down {minutes} minutes",
    ],
    "play": ["play some {genre} in the {room}", "put {genre} on the {room} speaker"],
    "lock": ["lock the {door} door", "make sure the {door} door is locked", "secure the {door} door"],
    "shopping": [
        "add {item} to the shopping list",
        "remember to buy {item}",
        "note that we're out of {item}",
    ],
}
MANNERS = ["{}.", "{}", "{}, please.", "please {}.", "hey, {}.", "{}, thanks."]


def main() -> None:
    rng, rows = random.Random(0), {}
    while len(rows) < 344:
        action = rng.choice(list(WORDINGS))
        wording = rng.choice(WORDINGS[action])
        slots = {name: rng.choice(values) for name, values in SLOTS.items() if f"{{{name}}}" in wording}
        request = rng.choice(MANNERS).format(wording.format(**slots))
        turns = [
            ("user", request[0].upper() + request[1:]),
            ("assistant", json.dumps({"action": action} | slots)),
        ]
        rows.setdefault(wording.format(**slots), [{"role": role, "content": text} for role, text in turns])
    lines = [json.dumps({"messages": messages}) + "\n" for messages in rows.values()]
    rng.shuffle(lines)
    Path(__file__).with_name("train.jsonl").write_text("".join(lines[:320]))
    Path(__file__).with_name("val.jsonl").write_text("".join(lines[320:]))


if __name__ == "__main__":
    main()
