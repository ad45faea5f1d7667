# McMaster: 18 photos in RGB, with Gaussian noise that is neither clipped nor rounded. Papers print sigma 15, 25 and 50.
# With no weights it scores the input: crwkv-sr test -opt mcmaster -m FILE --force_yml datasets:test:degradation:sigma=50
name: mcmaster
model_type: RestorationModel
scale: 1
num_gpu: auto

datasets:
  test:
    name: McMaster
    type: RestorationDataset
    dataroot_gt: datasets/McMaster
    color: rgb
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
