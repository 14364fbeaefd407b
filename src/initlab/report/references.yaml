# The references that the methods paragraph can cite, by citation text.
Mann and Whitney, 1947: H. B. Mann and D. R. Whitney. On a test of whether one of two random
  variables is stochastically larger than the other. Annals of Mathematical Statistics 18, 1947.
Schüürhuis et al., 2025: S. Schüürhuis, F. Konietschke and E. Brunner. A new approach to the
  nonparametric Behrens-Fisher problem with compatible confidence intervals. Biometrical Journal,
  2025. doi:10.1002/bimj.70096.
Tukey and McLaughlin, 1963: J. W. Tukey and D. H. McLaughlin. Less vulnerable confidence and
  significance procedures for location based on a single sample. Sankhyā A 25, 1963.
Bouthillier et al., 2021: X. Bouthillier and others. Accounting for variance in machine learning
  benchmarks. MLSys, 2021.
Holm, 1979: S. Holm. A simple sequentially rejective multiple test procedure. Scandinavian Journal
  of Statistics 6, 1979.
Lan and DeMets, 1983: K. K. G. Lan and D. L. DeMets. Discrete sequential boundaries for clinical
  trials. Biometrika 70, 1983.
Karem, 2023: I. K. Karem. Effects of Weight Initialization methods on FFN's. The Cardinal Edge 1(3),
  article 14, 2023.
He et al., 2015: K. He, X. Zhang, S. Ren and J. Sun. Delving deep into rectifiers. ICCV, 2015.
Glorot and Bengio, 2010: X. Glorot and Y. Bengio. Understanding the difficulty of training deep
  feedforward neural networks. AISTATS, 2010.
Saxe et al., 2014: A. M. Saxe, J. L. McClelland and S. Ganguli. Exact solutions to the nonlinear
  dynamics of learning in deep linear neural networks. ICLR, 2014.
Mishkin and Matas, 2016: D. Mishkin and J. Matas. All you need is a good init. ICLR, 2016.
Zhang et al., 2019: H. Zhang, Y. N. Dauphin and T. Ma. Fixup initialization. ICLR, 2019.
Kumar, 2017: S. K. Kumar. On weight initialization in deep neural networks. arXiv:1704.08863, 2017.
LeCun et al., 1998a: Y. LeCun, L. Bottou, Y. Bengio and P. Haffner. Gradient-based learning applied
  to document recognition. Proceedings of the IEEE 86, 1998a.
Greydanus and Kobak, 2024: S. Greydanus and D. Kobak. Scaling down deep learning with MNIST-1D.
  ICML, 2024.
Radford et al., 2019: A. Radford, J. Wu, R. Child, D. Luan, D. Amodei and I. Sutskever. Language
  models are unsupervised multitask learners. OpenAI, 2019.
Demšar, 2006: J. Demšar. Statistical comparisons of classifiers over multiple data sets. Journal of
  Machine Learning Research 7, 1-30, 2006.
Benavoli et al., 2016: A. Benavoli, G. Corani and F. Mangili. Should we really use post-hoc tests
  based on mean-ranks? Journal of Machine Learning Research 17(5), 1-10, 2016.
LeCun et al., 1998b: Y. LeCun, L. Bottou, G. B. Orr and K.-R. Müller. Efficient BackProp. In Neural
  Networks, Tricks of the Trade, LNCS 1524, 1998b.
Xiao et al., 2017: H. Xiao, K. Rasul and R. Vollgraf. Fashion-MNIST, a novel image dataset for
  benchmarking machine learning algorithms. arXiv:1708.07747, 2017.
Meek et al., 2002: C. Meek, B. Thiesson and D. Heckerman. The learning-curve sampling method applied
  to model-based clustering. Journal of Machine Learning Research 2, 397-418, 2002.
Jennison and Turnbull, 1989: C. Jennison and B. W. Turnbull. Interim analyses, the repeated
  confidence interval approach. Journal of the Royal Statistical Society B 51, 1989.
