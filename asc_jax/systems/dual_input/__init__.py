"""Systems 1 to 4 of Jung et al. (2017): log mel frames and an i-vector into a network per channel.

`system` runs the stages in order. `encoder` computes the two inputs, `objective` defines the
network's loss and scores, and `training` has the learning-rate schedule and data duplication.
"""
