"""Model code: chains of pointwise ops in a Dynamo graph, each run as one selected kernel."""
