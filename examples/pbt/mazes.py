"""MiniGrid's environments (Chevalier-Boisvert et al. 2023), with cached first-person observations."""

import gymnasium
import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.constants import OBJECT_TO_IDX, STATE_TO_IDX

MOVE_ACTIONS = [Actions.left, Actions.right, Actions.forward]
OBJECT_ACTIONS = [Actions.pickup, Actions.toggle]
TILE_TYPES = np.array([OBJECT_TO_IDX[name] for name in ("empty", "wall", "goal", "key", "door")])
MAX_CACHE_SIZE = 200_000

# Generating an observation takes most of MiniGrid's time, and the same states recur.
_observation_cache = {}


def encode_observation(image):
    """Return booleans of shape `(7, 7, 6)`: a channel for each of `TILE_TYPES`, and one for open doors.

    An occluded tile is False in every channel.
    """
    is_type = image[..., :1] == TILE_TYPES
    is_open_door = is_type[..., -1:] & (image[..., 2:] == STATE_TO_IDX["open"])
    return np.concatenate([is_type, is_open_door], axis=-1)


class MazeEnv:
    """The agent observes 7 x 7 tiles ahead. The only reward is at the goal: 1, minus up to 0.9 for time."""

    def __init__(self, game, seed):
        self.env = gymnasium.make(f"MiniGrid-{game}-v0", disable_env_checker=True).unwrapped
        self.env.np_random = np.random.default_rng(seed)
        # MiniGrid's `step` would generate every observation. `_get_observation` does so on a cache miss.
        self._generate_observation, self.env.gen_obs = self.env.gen_obs, lambda: None
        self._actions = MOVE_ACTIONS + OBJECT_ACTIONS if game.startswith("DoorKey") else MOVE_ACTIONS
        self.action_count = len(self._actions)

    def reset(self):
        self.env.reset()
        self._update_grid_key()
        return self._get_observation()

    def step(self, action):
        env, action = self.env, self._actions[action]
        may_change_grid = (
            action in OBJECT_ACTIONS and (tile := env.grid.get(*env.front_pos)) and tile.type != "wall"
        )
        _, reward, terminated, truncated, _ = env.step(action)
        if may_change_grid:
            self._update_grid_key()
        return self._get_observation(), reward, terminated or truncated

    def _update_grid_key(self):
        self._grid_key = self.env.grid.encode().tobytes()

    def _get_observation(self):
        env = self.env
        cache_key = self._grid_key, *env.agent_pos, env.agent_dir, env.carrying is None
        observation = _observation_cache.get(cache_key)
        if observation is None:
            if len(_observation_cache) >= MAX_CACHE_SIZE:
                _observation_cache.clear()
            observation = encode_observation(self._generate_observation()["image"])
            _observation_cache[cache_key] = observation
        return observation


def add_maze_argument(parser, default):
    names = [name.removeprefix("MiniGrid-").removesuffix("-v0") for name in gymnasium.registry]
    games = [name for name in names if name.startswith(("DoorKey", "Empty", "FourRooms", "SimpleCrossing"))]
    parser.add_argument("--game", choices=games, default=default, help="the MiniGrid maze (%(default)s)")
