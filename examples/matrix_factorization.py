"""Factorize a rating matrix from 4% of its entries. With RowGrad, a step updates only the batch's rows."""

import numpy as np

import fastopt

USERS, ITEMS, RANK, NOISE = 2000, 1000, 4, 0.1


def generate_ratings(count, rng):
    user_factors, item_factors = rng.normal(size=(USERS, RANK)), rng.normal(size=(ITEMS, RANK))
    users, items = np.divmod(rng.choice(USERS * ITEMS, count, replace=False), ITEMS)
    return users, items, np.vecdot(user_factors[users], item_factors[items]) + rng.normal(0, NOISE, count)


def loss_and_grad(params, batch):
    users, items, ratings = batch
    user_factors, item_factors = params["users"][users], params["items"][items]
    loss, prediction_grad = fastopt.losses.mean_squared_error(np.vecdot(user_factors, item_factors), ratings)
    return loss, {
        "users": fastopt.RowGrad(users, prediction_grad[:, None] * item_factors),
        "items": fastopt.RowGrad(items, prediction_grad[:, None] * user_factors),
    }


def main():
    rng = np.random.default_rng(0)
    train, validation, test = fastopt.split(generate_ratings(100_000, rng))
    params = {"users": rng.normal(0, 0.1, (USERS, RANK)), "items": rng.normal(0, 0.1, (ITEMS, RANK))}
    optimizer = fastopt.Adam(params, lr=fastopt.schedules.ReduceOnPlateau(0.02, factor=0.3, patience=1))
    fastopt.fit(loss_and_grad, optimizer, train, epochs=30, batch_size=256, validation=validation)
    error = loss_and_grad(params, test)[0] ** 0.5
    print(f"test error {error:.3f} (root mean square); the noise alone accounts for {NOISE}")
    return error


if __name__ == "__main__":
    main()
