# BSD68: 68 grey photos, with Gaussian noise that is neither clipped nor rounded. Papers print sigma 15, 25 and 50.
# With no weights it scores the input: crwkv-sr test -opt bsd68 -m FILE --force_yml datasets:test:degradation:sigma=50
name: bsd68
model_type: RestorationModel
scale: 1
num_gpu: auto

datasets:
  test:
    name: BSD68
    type: RestorationDataset
    dataroot_gt: datasets/BSD68
    color: grey
    degradation: {type: gaussian, sigma: 25, clip: false}
    seed: 0

path:
  pretrain_network_g: ~

val:
  baseline: true
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}
    ssim: {type: calculate_ssim, crop_border: 0}
