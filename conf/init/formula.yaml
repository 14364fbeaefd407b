name: ${formula.name}
distribution: ${formula.distribution}
scale: ${formula.scale}
