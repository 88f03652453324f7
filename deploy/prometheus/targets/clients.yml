# For example:
# - targets: ["trainer-0:9465", "trainer-0:9466"]
[]
