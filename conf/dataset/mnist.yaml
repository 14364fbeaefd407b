name: mnist
reader: images
train_rows: [0, 25000]
test_rows: [50000, 60000]
