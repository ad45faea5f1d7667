# Set12: 12 grey photos, with Gaussian noise that is neither clipped nor rounded. Papers print sigma 15, 25 and 50.
# With no weights it scores the input: crwkv-sr test -opt set12 -m FILE --force_yml datasets:test:degradation:sigma=50
name: set12
model_type: RestorationModel
scale: 1
num_gpu: auto

datasets:
  test:
    name: Set12
    type: RestorationDataset
    dataroot_gt: datasets/Set12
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
