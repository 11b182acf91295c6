model: {architecture: {type: sequential, layers: [5]}}
data: {source: table.csv, output_column: price}
training: {max_steps: 3}
output: {dir: table}
