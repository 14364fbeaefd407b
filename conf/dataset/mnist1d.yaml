name: mnist1d
reader: arrays
hidden: [100, 100]
